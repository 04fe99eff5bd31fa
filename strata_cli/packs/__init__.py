"""Models on disk: what users call them, their headers, downloading, conversion and the pack manifest."""
