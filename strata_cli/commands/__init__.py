"""One small file for each command. Heavy imports go inside the functions, so that `strata --help` is quick."""
