"""What a supervisor and its worker tell each other, through a private, temporary folder."""
