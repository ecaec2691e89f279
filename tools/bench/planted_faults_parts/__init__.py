"""How planted_faults.py reads programs, and the mistakes that it makes in them."""
