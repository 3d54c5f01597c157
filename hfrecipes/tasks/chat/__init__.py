"""Replies, tool calls and preferences."""
