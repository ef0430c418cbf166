"""What a diagnosis writes: a fixed copy of the model, a bug report and a bundle."""
