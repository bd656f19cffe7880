"""How options are read from files and flags, and in other routers' spellings."""
