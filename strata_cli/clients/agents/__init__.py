"""The programs that `strata launch` and `strata connect` point at a server, one file each."""
