"""Language models as judges, and the rewards that ask them."""
