package apiserver

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// The API server's protobuf form of a list: a magic number, then an envelope
// (runtime.Unknown) with the list in one of its fields. Every field of both is length-delimited.
const (
	magic         = "k8s\x00"
	fieldList     = 2 // of the envelope
	fieldMetadata = 1 // of the list
	fieldItem     = 2 // of the list

	wireTypeBytes = 2
	// etcd holds objects of 1.5 MiB by default.
	maxObjectSize = 64 << 20
)

// readList decodes a list piece by piece. The callbacks must not keep their argument.
// A list that is cut short is an error, even between two items: it would pass for deletions.
func readList(body io.Reader, metadata, item func([]byte) error) error {
	r := &fieldReader{source: bufio.NewReaderSize(body, 64<<10)}
	if start, err := r.readValue(uint64(len(magic))); err != nil || string(start) != magic {
		return errors.Join(errors.New("the reply is not protobuf"), err)
	}
	length, err := r.seekField(fieldList)
	if err != nil {
		return err
	}
	for end := r.offset + length; r.offset < end; {
		field, length, err := r.readHeader()
		if err != nil {
			return err
		}
		value, err := r.readValue(length)
		switch {
		case err == nil && field == fieldMetadata:
			err = metadata(value)
		case err == nil && field == fieldItem:
			err = item(value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type fieldReader struct {
	source *bufio.Reader
	offset uint64
	buffer []byte
}

// ReadByte serves binary.ReadUvarint.
func (r *fieldReader) ReadByte() (byte, error) {
	r.offset++
	return r.source.ReadByte()
}

// seekField skips to a field's value, and returns its length.
func (r *fieldReader) seekField(expectedField uint64) (uint64, error) {
	for {
		field, length, err := r.readHeader()
		if err != nil || field == expectedField {
			return length, err
		}
		if _, err := r.readValue(length); err != nil {
			return 0, err
		}
	}
}

func (r *fieldReader) readHeader() (field, length uint64, err error) {
	tag, err := binary.ReadUvarint(r)
	if err != nil {
		return 0, 0, err
	}
	if tag&7 != wireTypeBytes {
		return 0, 0, fmt.Errorf("field %d has wire type %d", tag>>3, tag&7)
	}
	length, err = binary.ReadUvarint(r)
	return tag >> 3, length, err
}

func (r *fieldReader) readValue(length uint64) ([]byte, error) {
	if length > maxObjectSize {
		return nil, fmt.Errorf("an object of %d bytes is past the limit of %d", length, maxObjectSize)
	}
	r.buffer = slices.Grow(r.buffer[:0], int(length))[:length]
	r.offset += length
	_, err := io.ReadFull(r.source, r.buffer)
	return r.buffer, err
}
