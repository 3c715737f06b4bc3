"""`split_dataset_by_node`, where scripts written for Hugging Face `datasets` import it from."""

from parmap.dataset.combining import split_dataset_by_node

__all__ = ["split_dataset_by_node"]
