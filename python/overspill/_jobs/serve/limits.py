"""What one request may ask, and how much may wait. docs/serving.md states them."""

BODY_BYTES = 8 << 20
BODY_SECONDS = 60  # For it to arrive.
MESSAGES = 4096
CHOICES = 256  # Its prompts, times `n`.
STOPS = 64
STOP_CHARACTERS = 1024
ALTERNATIVES = 20  # Log probabilities at each position.
SCORES = 1 << 22  # Log probabilities in all. They are kept until the request ends.
REPLY_TOKENS = 1 << 17

# Of all requests that have not been answered.
QUEUED_CHOICES = 1024
QUEUED_BYTES = 256 << 20
