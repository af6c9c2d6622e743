"""Operations on a server that need work on this machine too."""
