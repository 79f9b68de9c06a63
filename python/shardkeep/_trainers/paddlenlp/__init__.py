"""The adapter for PaddleNLP's trainers. It imports neither Paddle nor PaddleNLP until they run."""
