"""SongNet: Chinese ci in rigid forms."""
