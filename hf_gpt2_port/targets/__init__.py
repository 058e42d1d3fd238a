"""Writers for the trainers' formats. Each runs its format's layout backwards."""
