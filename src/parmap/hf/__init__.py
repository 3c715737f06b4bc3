"""All that parmap knows of the classes of Hugging Face `datasets`. Only a conversion to them imports that package."""
