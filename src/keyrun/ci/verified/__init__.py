"""The verified branch, and finding and reverting what keeps it back."""
