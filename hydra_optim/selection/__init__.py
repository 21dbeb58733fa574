"""What a model holds, and which of it a selector means.

These terms are used throughout:

- A *slot* is one name of one parameter, given as its position in `Inventory.slots`. A tied tensor
  has several. A set of slots is often kept as a bit mask.
- A *node* is a module at one place in the model's tree. Its `span` is the slots at and below it.
- A *weight* is a matrix or a kernel, as opposed to a bias or a gain.
- The *past* of a value is the slots that went into it.
- A *step* is what counts as one layer of depth: a block, or a layer in a long run of layers.
"""
