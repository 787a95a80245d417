"""What runs inside a program that ``doctor run`` watches. It imports no library that the program does not."""
