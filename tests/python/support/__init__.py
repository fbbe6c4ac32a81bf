"""What the tests share: seeded layers and models, their references, and ways to run them."""
