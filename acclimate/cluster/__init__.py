"""`run` and `bench` on a Ray cluster. Nothing else imports Ray."""
