"""What a build costs and what verifying it found, as text, JSON and HTML."""
