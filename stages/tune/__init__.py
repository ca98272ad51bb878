"""The stages behind `tune`, and the one that gives a model the variant that was kept for its architecture."""
