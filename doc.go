// Package sherd trains neural networks. You write an ordinary training step; [Session.Compile] captures its forward
// pass, backward pass, optimizer and communication as one graph, and runs that on the CPU or an NVIDIA GPU.
//
// Tensors are immutable. Only a [Param] or a [State] changes.
//
// Ops panic with an [*Error], so that model code needs no error handling. [Compiled.Run], [Session.Scope] and [Try]
// return that error.
//
// Tensor memory is off the Go heap. A scope or a compiled call frees the tensors made in it. Outside both, call
// [Tensor.Free] or leave them to the garbage collector.
package sherd
