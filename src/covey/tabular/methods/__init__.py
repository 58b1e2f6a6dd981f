"""What a question can ask of a table. Each method is a file, and the others here serve several."""
