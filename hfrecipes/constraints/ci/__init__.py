"""SongNet's forms: its input streams, and the processor that holds it to them."""
