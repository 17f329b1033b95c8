"""What every other package leans on: checks of arguments, conditions, addresses and forks."""
