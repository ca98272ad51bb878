"""How each kernel is tiled for its device: by a cost model, or as the tuner measured."""
