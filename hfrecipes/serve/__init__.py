"""Answers over HTTP. Only `server` can be imported without FastAPI."""
