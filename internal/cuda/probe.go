package cuda

import (
	"errors"
	"fmt"

	"github.com/sherd-ml/sherd/internal/cuda/nv"
	"github.com/sherd-ml/sherd/internal/host/nvlib"
)

// ErrMissing matches an error that means that the machine lacks a GPU or one of NVIDIA's libraries.
var ErrMissing = nvlib.ErrMissing

type missingError struct{ error }

func (missingError) Is(target error) bool { return target == ErrMissing }

// Report is what Probe found.
type Report struct {
	Cards     []Card
	Libraries []Library
	Err       error // why Open would fail, or nil
}

// Card is one GPU.
type Card struct {
	Name, Arch string
	Bytes      int64
}

// Library is one of NVIDIA's libraries. Err says why it is missing, and how to get it.
type Library struct {
	Name, Version, Path string
	Err                 error
}

const oldestArch = 80

// findCards returns at least one card. It returns the driver whenever there is one.
func findCards() (*nv.Driver, []nv.Card, error) {
	driver, err := nv.OpenDriver()
	if driver == nil {
		return nil, nil, err
	}
	var cards []nv.Card
	if err == nil {
		cards, err = driver.Cards()
	}
	if err == nil && len(cards) == 0 {
		err = errors.New("it lists none")
	}
	if err != nil {
		return driver, nil, missingError{fmt.Errorf("the NVIDIA driver finds no usable GPU (%w): check nvidia-smi and CUDA_VISIBLE_DEVICES", err)}
	}
	return driver, cards, nil
}

func checkCard(card nv.Card) error {
	if card.Arch < oldestArch {
		return missingError{fmt.Errorf("%s is sm_%d, and sherd needs sm_%d (Ampere) or later", card.Name, card.Arch, oldestArch)}
	}
	return nil
}

// Works reports whether Probe would find no fault. Without a card, it spares the search for libraries.
func Works() bool {
	_, _, err := findCards()
	return err == nil && Probe().Err == nil
}

// Probe reports on the machine's GPUs and libraries. It makes no context, and so takes no memory on any card.
func Probe() (r Report) {
	driver, cards, err := findCards()
	for _, card := range cards {
		r.Cards = append(r.Cards, Card{card.Name, fmt.Sprint("sm_", card.Arch), card.Bytes})
	}
	r.Err = err
	if err == nil {
		r.Err = checkCard(cards[0])
	}
	if driver != nil {
		err = nil
	}
	r.add(nvlib.Driver, driver, err)
	compiler, compilerErr := nv.OpenNVRTC()
	r.add(nvlib.NVRTC, compiler, compilerErr)
	cublas, cublasErr := nv.OpenCublasLt()
	r.add(nvlib.CublasLt, cublas, cublasErr)
	cudnn, err := nv.OpenCuDNN()
	r.add(nvlib.CuDNN, cudnn, err)
	if err == nil && limitOf(cudnn.Release()) != nil {
		r.Libraries[len(r.Libraries)-1].Version += " (" + limitOf(cudnn.Release()).outcome + ")"
	}
	nccl, err := nv.OpenNCCL()
	r.add(nvlib.NCCL, nccl, err)
	if r.Err == nil {
		r.Err = errors.Join(compilerErr, cublasErr)
	}
	return r
}

type opened interface {
	Version() string
	File() string
}

func (r *Report) add(name nvlib.Name, lib opened, err error) {
	found := Library{Name: name.String(), Err: err}
	if err == nil {
		found.Version, found.Path = lib.Version(), lib.File()
	}
	r.Libraries = append(r.Libraries, found)
}
