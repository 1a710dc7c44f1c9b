# A folder for each family of ops. With no USES, they see the public headers alone, as any other op
# library does.
ext_add_part(ext_ops FOLDERS *)
