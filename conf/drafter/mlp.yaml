# An MLP speculator, named by drafter.name.
