package optim

// EmulateFloat16 has a narrow model take the iteration of a GPU on any device.
func (o *Muon) EmulateFloat16() { o.emulatesFloat16 = true }
