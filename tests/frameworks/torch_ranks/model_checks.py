def on_a_line(mesh): pass
def on_a_grid(mesh): pass
