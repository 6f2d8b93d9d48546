"""Image-QA evaluation: questions, predictions, metrics and reports."""
