"""What every layer needs: errors, folders, files, settings and safe terminal text."""
