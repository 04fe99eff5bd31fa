"""A reply as styled lines. Only the marks that are drawn as a style or a layout are left out."""
