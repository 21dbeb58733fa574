"""The app behind train.py. The library never imports it."""
