package bucket

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
)

// ReadUncached is like ReadPieces, but downloads exactly that range, and neither uses nor fills the local cache. It does not
// rely on the size that the object had when it was listed.
func (f *file) ReadUncached(data []byte, offset int64) error {
	if len(data) == 0 {
		return nil
	}
	c, key := f.bucket.client, f.name.String()
	ctx, _ := f.bucket.downloads.currentContext()
	isShort := false
	err := c.retryWithin(ctx, opGet, "reading "+key, func(call *call) error {
		wanted := fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(data))-1)
		out, err := c.s3.GetObject(ctx, &s3.GetObjectInput{Bucket: &c.Bucket, Key: new(c.Prefix + key), Range: &wanted})
		if err != nil {
			isShort = errorReplyIn(err).status == http.StatusRequestedRangeNotSatisfiable
			if isShort {
				return nil
			}
			return c.orMissing(key, err)
		}
		defer func() { _ = out.Body.Close() }() // ReadFull reports a body that breaks off
		// A service may answer without a range if that is the whole object.
		isWhole := out.ContentRange == nil && out.ETag != nil && offset == 0
		if !isWhole && !strings.HasPrefix(aws.ToString(out.ContentRange), fmt.Sprintf("bytes %d-", offset)) {
			return errors.New("it sent a different range than was requested")
		}
		isShort = out.ContentLength != nil && *out.ContentLength < int64(len(data))
		if isShort {
			return nil
		}
		for piece := range slices.Chunk(data, granule) {
			if _, err := io.ReadFull(out.Body, piece); err != nil {
				// A connection that breaks says nothing about the object's size, so the error must not be io.EOF.
				return errors.New("the download broke off: " + err.Error())
			}
			call.progress()
		}
		return nil
	})
	if err == nil && isShort {
		return io.EOF
	}
	return err
}
