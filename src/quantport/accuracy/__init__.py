"""What did quantizing cost? A source runs the models, and these modules do the arithmetic."""
