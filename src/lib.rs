//! Reads Zarr chunks from storage into DLPack tensors.
