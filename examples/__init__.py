"""Small programs that the manual uses. They are installed as `meshformer.examples`."""
