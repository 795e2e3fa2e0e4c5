"""Taking results out: boards as frames, and a row's model, images and protocol as files."""
