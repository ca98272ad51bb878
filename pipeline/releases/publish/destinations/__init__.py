"""The places that can be published to: a folder or an fsspec URL, and Hugging Face."""
