"""The jobs of the command line, as functions: `mf.train` and its neighbours."""
