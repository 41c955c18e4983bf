"""Examples from users' files and from the web."""
