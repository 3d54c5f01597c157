"""The engine, constraints, and bulk jobs."""
