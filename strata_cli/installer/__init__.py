"""What setup.sh and START-HERE.bat do. It runs before anything is installed, so it uses the standard library alone."""
