"""An honest server watches the training, and then rebuilds images without the client's weights."""
