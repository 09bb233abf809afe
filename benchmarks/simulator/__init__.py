"""A machine with a GPU, in virtual time. It shows logic, and never a card's speed or accuracy."""
