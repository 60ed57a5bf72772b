"""Other libraries' signatures, as thin layers over this package. Import the one that you need."""
