package safetensors

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/sherd-ml/sherd/internal/format/torchsave"
)

// readAny is readHeader for the files of torch.save too. Their first bytes are no length that a header may have.
func readAny(file io.ReaderAt, size int64) ([]*Tensor, map[string]string, error) {
	start := make([]byte, torchsave.Signature)
	_, _ = file.ReadAt(start, 0) // readHeader reports a failure
	if binary.LittleEndian.Uint64(start) <= maxHeaderSize || !torchsave.Is(start) {
		return readHeader(file, size)
	}
	found, err := torchsave.Read(file, size)
	if err != nil {
		return nil, nil, fmt.Errorf("read as a file from torch.save: %w", err)
	}
	var tensors []*Tensor
	for _, each := range found {
		t := &Tensor{Info: Info{each.Name, DType(each.DType), each.Shape}, file: each.Data}
		if err := t.validate(); err != nil {
			return nil, nil, err
		}
		tensors = append(tensors, t)
	}
	return tensors, nil, nil
}
