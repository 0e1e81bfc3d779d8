"""What each trainer needs. None of them is imported before it is used."""
