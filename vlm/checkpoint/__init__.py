"""Models on disk: our own format, and Hugging Face import and export."""
