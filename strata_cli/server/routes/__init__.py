"""The handlers of the routes, which `server/app.py` lists."""
