"""An audit of published weights: the class track, played against a model that is given."""
